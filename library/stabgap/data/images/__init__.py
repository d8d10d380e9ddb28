"""Images, as one kind of `Inputs`: from files or arrays to normalised batches on the device."""
