# One image for brokers, workers and the client commands. See docs/reference/broker.md#containers.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates libatomic1 libgomp1 libseccomp2 libstdc++6 python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv
COPY requirements/server.lock /source/
RUN python3 -m venv /opt/strongroom \
    && /opt/strongroom/bin/pip install --no-cache-dir --only-binary :all: --require-hashes \
        --requirement /source/server.lock
COPY . /source
# The lock has the build backend too, so nothing unhashed is fetched.
RUN /opt/strongroom/bin/pip install --no-cache-dir --no-index --no-build-isolation \
        '/source[mcp,pkcs11,postgresql,s3,vault]' \
    && /opt/strongroom/bin/pip uninstall --yes pip setuptools

FROM system
# For the sgx and direct backends: Gramine's own apt repository, and the SHA-256 of its keyring.
ARG GRAMINE_REPOSITORY=""
ARG GRAMINE_KEYRING_SHA256=""
RUN set -eu; \
    if [ -n "$GRAMINE_REPOSITORY" ]; then \
        . /etc/os-release; \
        keyring=/usr/share/keyrings/gramine-keyring-$VERSION_CODENAME.gpg; \
        /usr/lib/apt/apt-helper download-file "${GRAMINE_REPOSITORY%/}/${keyring##*/}" "$keyring" \
            "SHA256:${GRAMINE_KEYRING_SHA256:?is needed with GRAMINE_REPOSITORY}"; \
        echo "deb [signed-by=$keyring] $GRAMINE_REPOSITORY $VERSION_CODENAME main" \
            >/etc/apt/sources.list.d/gramine.list; \
        apt-get update; \
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends 'gramine=1.9*'; \
        rm -rf /var/lib/apt/lists/*; \
    fi
RUN groupadd --gid 10001 strongroom \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/strongroom --shell /usr/sbin/nologin strongroom \
    && install --directory --owner 10001 --group 10001 --mode 0700 /var/lib/strongroom \
    && find / -xdev -type f -perm /6000 -exec chmod ug-s {} +
COPY --from=build /opt/strongroom /opt/strongroom

ENV PATH=/opt/strongroom/bin:$PATH STRONGROOM_HOME=/var/lib/strongroom
USER 10001:10001
WORKDIR /var/lib/strongroom
EXPOSE 7443
# A jail's processes can outlast their parent for a moment, and someone must reap them.
ENTRYPOINT ["tini", "--", "strongroom"]
CMD ["--help"]
