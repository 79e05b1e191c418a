"""Loading a target with its drafts, and sharing out memory among them."""
