"""The builder that mappers and passes emit nodes with."""
