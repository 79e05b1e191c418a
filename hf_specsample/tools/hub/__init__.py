"""What goes to the Hugging Face Hub: a `custom_generate` repository, and a demo for a Space."""
