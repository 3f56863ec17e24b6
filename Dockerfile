FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
# No cache of target: every checkout would share it, and Cargo, which goes by modification times, could ship another's binary.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    cargo build --release --locked --bin headgate \
    && install -D target/release/headgate /out/headgate \
    && ln -s headgate /out/ratelimit \
    && mkdir /empty

FROM gcr.io/distroless/cc-debian13:nonroot
# Envoy Gateway and Istio's sample start /bin/ratelimit. In this image /bin is a link to /usr/bin.
COPY --from=build /out/ /usr/bin/
COPY LICENSE /usr/share/doc/headgate/LICENSE
# One node keeps its state here. A new volume takes its owner from this folder, and the image has no mkdir.
COPY --from=build --chown=65532:65532 /empty/ /var/lib/headgate/
ENV HEADGATE_DATA_DIR=/var/lib/headgate
VOLUME /var/lib/headgate
# By number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080 8081
# As in the image of envoyproxy/ratelimit. Under this name, an argument such as a repeated /bin/ratelimit is ignored.
ENTRYPOINT ["/bin/ratelimit"]
