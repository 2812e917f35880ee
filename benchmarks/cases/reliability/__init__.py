"""Cases that check long runs, fault recovery, policy selection and exported policies."""
