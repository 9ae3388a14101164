"""The device, the precision and the settings of the process."""
