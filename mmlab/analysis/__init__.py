"""One file for each question that mmlab answers by calculation or by a real run."""
