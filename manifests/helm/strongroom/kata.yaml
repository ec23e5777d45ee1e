# A virtual machine around each worker. Under the bubblewrap jail the worker is a privileged
# container inside it, so the class must really be Kata's. See docs/guides/deploy-a-cluster.md.
worker:
  sandbox: kata
  runtimeClassName: kata-qemu
