"""lmkit's command line: it parses, calls the library, and displays."""
