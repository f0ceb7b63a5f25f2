"""Hot PATE (Cohen et al., arXiv 2312.02132), which writes text from sensitive records.

`step` has the algorithm, `design` its calibration, and `decoding` the loop over tokens.
"""
