# From the top of the repository: docker build -f deploy/Dockerfile -t croupier .

FROM rust:1.100-trixie AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p croupier

FROM debian:trixie-slim
COPY --from=build /src/target/release/croupier /usr/local/bin/croupier
# The user of Spark's own images, who owns the shuffle files.
USER 185:185
EXPOSE 7337 7338
ENTRYPOINT ["croupier"]
CMD ["--help"]
