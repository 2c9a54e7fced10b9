FROM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /mqttkube ./cmd/mqttkube && mkdir /data

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /mqttkube /mqttkube
COPY --from=build --chown=65532:65532 /data /data
USER 65532:65532
ENV MQTTKUBE_BIND=0.0.0.0 MQTTKUBE_DATA_DIR=/data
VOLUME /data
EXPOSE 1883 8883 8083 50000
ENTRYPOINT ["/mqttkube"]
