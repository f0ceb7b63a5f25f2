"""One private run: its store, its ledger file, its folders and its privacy statement."""
