"""The one door to a run's labels and noise, with its ledger file and its folders."""
