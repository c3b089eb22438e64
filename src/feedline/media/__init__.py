"""What the decoders of sound and video share. Their files come from `stages.read.OpenFile`."""
