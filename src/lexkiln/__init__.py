"""lexkiln turns a raw corpus into a pre-trained, exported model. The public functions are in `lexkiln.api`."""
