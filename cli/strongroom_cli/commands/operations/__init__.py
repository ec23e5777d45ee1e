"""Running a broker and its workers."""
