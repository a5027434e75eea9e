"""One module for each subcommand. They import the converter only when they run, so that --help is instant."""
