"""The reports that `inspect` and `score` show, and fairseq's format for `generate`."""
