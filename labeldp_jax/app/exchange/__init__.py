"""Training by one party on the labels of another, through files of requests and answers."""
