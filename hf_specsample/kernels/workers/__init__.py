"""The compiled code. A worker is a C function that several threads run at once on one job of raw addresses."""
