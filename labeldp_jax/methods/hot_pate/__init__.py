"""Hot PATE: from sensitive records to synthetic text."""
