import os
import sys

from strongroom_enclave.image import Image

try:
    image = Image()  # most modules can be imported only after this
    if image.is_a_broker:
        image.run_broker()

    from strongroom_enclave.runtime import main

    main(image)
except Exception:
    sys.excepthook(*sys.exc_info())  # reaches the host only if the console was never captured
    os._exit(1)
