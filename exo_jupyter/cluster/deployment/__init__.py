"""One loaded model: preparing it, launching it, and replaying its work after a failure."""
