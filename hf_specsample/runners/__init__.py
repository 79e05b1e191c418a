"""Running a model over a KV store: one interface, a back end for each kind of model and device, and the choice."""
