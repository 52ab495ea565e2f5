"""The forms in which arrays arrive: concrete or traced, masked, labelled or sharded."""
