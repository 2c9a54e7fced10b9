// Tracing carries W3C trace context in the user property traceparent, across a queue and a query.
// A PublishInterceptor injects it into every message, and each handler extracts it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
)

var propagator propagation.TraceContext

// injectTraceContext is a PublishInterceptor that adds the span of ctx to p. A message that already
// has a traceparent keeps it: for an MQTT client, ctx belongs to the connection and not to the message.
func injectTraceContext(ctx context.Context, _ mqttkube.Access, p *mqttkube.Publication) error {
	if _, exists := p.Properties.User("traceparent"); exists || !trace.SpanContextFromContext(ctx).IsValid() {
		return nil
	}
	carrier := propagation.MapCarrier{}
	propagator.Inject(ctx, carrier)
	for key, value := range carrier {
		p.Properties = p.Properties.AppendUser(key, value)
	}
	return nil
}

// extractTraceContext returns ctx with the remote span of properties, if they have a valid one.
func extractTraceContext(ctx context.Context, properties props.Block) context.Context {
	carrier := propagation.MapCarrier{}
	for _, key := range propagator.Fields() {
		carrier[key], _ = properties.User(key)
	}
	return propagator.Extract(ctx, carrier)
}

// processOrder publishes an order to a queue, whose worker sends a query. It returns when all spans have ended.
func processOrder(ctx context.Context, bridge mqttkube.Bridge, tracer trace.Tracer) error {
	client := mqttkube.NewClient(bridge, mqttkube.Identity{ClientID: "shop"})
	defer client.Close() // it waits for the handlers

	prices := mqttkube.ConsumeOptions{Filter: "$serve/queries/price"}
	_, err := client.Respond(ctx, prices, func(ctx context.Context, query *mqttkube.Received) (mqttkube.Response, error) {
		_, span := tracer.Start(extractTraceContext(ctx, query.Properties), "serve price", trace.WithSpanKind(trace.SpanKindServer))
		defer span.End()
		return mqttkube.Response{Body: []byte("42")}, nil
	})
	if err != nil {
		return err
	}

	results := make(chan error, 1)
	orders := mqttkube.ConsumeOptions{Filter: "$share/workers/queues/orders"}
	_, err = client.Consume(ctx, orders, func(ctx context.Context, order *mqttkube.Received) error {
		ctx, span := tracer.Start(extractTraceContext(ctx, order.Properties), "process order", trace.WithSpanKind(trace.SpanKindConsumer))
		defer span.End()
		response, err := client.Request(ctx, "queries/price", order.Payload)
		if err == nil {
			err = response.Err()
		}
		results <- err
		return nil
	})
	if err != nil {
		return err
	}

	ctx, span := tracer.Start(ctx, "send order", trace.WithSpanKind(trace.SpanKindProducer))
	defer span.End()
	if err := client.Publish(ctx, "queues/orders", []byte("bolts")); err != nil {
		return err
	}
	return <-results
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	exporter := tracetest.NewInMemoryExporter() // a service would export to a collector
	provider := sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter))
	defer func() { err = errors.Join(err, provider.Shutdown(ctx)) }()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{PublishInterceptors: []mqttkube.PublishInterceptor{injectTraceContext}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, gateway.Shutdown(ctx)) }()

	if err := processOrder(ctx, gateway, provider.Tracer("shop")); err != nil {
		return err
	}
	printChildren(exporter.GetSpans(), trace.SpanID{}, "")
	return nil
}

// printChildren prints the descendants of the span parentID as an indented tree.
func printChildren(spans tracetest.SpanStubs, parentID trace.SpanID, indent string) {
	for _, span := range spans {
		if span.Parent.SpanID() == parentID {
			fmt.Printf("%s%s (%v)\n", indent, span.Name, span.SpanKind)
			printChildren(spans, span.SpanContext.SpanID(), indent+"  ")
		}
	}
}
