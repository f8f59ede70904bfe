"""The processes of a job: how they start, meet and end, and their mesh."""
