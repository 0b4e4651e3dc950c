# From the repository's root: docker build -f deploy/Dockerfile -t driftgate .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/driftgate /usr/local/bin/driftgate
ENV DRIFTGATE_CONFIG=/etc/driftgate/driftgate.toml
EXPOSE 7946/udp 8429 8081
ENTRYPOINT ["/usr/local/bin/driftgate"]
CMD ["serve"]
