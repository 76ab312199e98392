"""Getting records and events to sinks without ever holding up training."""
