# A sealed broker. Give broker.settings.sealed.stewards in your own values. See docs/guides/deploy-a-cluster.md.
broker:
  # It runs in an enclave, so it need not keep off the nodes that have SGX or a worker.
  affinity: null
  settings:
    custody: null
    sealed:
      # The image's own, so that a release is made from the image and these values alone.
      public_cas: /etc/ssl/certs/ca-certificates.crt
