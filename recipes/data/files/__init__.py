"""File formats. Each reader gives records, with the line that each starts on."""
