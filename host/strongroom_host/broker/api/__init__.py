"""The gRPC server and the HTTP one. Handlers translate and delegate."""
