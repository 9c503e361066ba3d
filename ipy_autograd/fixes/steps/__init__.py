"""The steps of a fix: they swap the edited code, and continue the failed run where it stood."""
