"""The only code that knows a device, a processor or a private torch call."""
