"""The Connect protocol over HTTP/1.1. It only translates: `dispatch` serves every call."""
