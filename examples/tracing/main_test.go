package main

import (
	"testing"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/mqttkubetest"
	"github.com/mqttkube/bridge/mqttkube/props"
)

func Example() {
	main()
	// Output:
	// send order (producer)
	//   process order (consumer)
	//     serve price (server)
}

func TestEachHandlerSpanIsAChildOfTheSenderSpan(t *testing.T) {
	exporter := tracetest.NewInMemoryExporter()
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter)).Tracer("test")
	gateway := mqttkubetest.New(t, mqttkube.Options{PublishInterceptors: []mqttkube.PublishInterceptor{injectTraceContext}})
	if err := processOrder(t.Context(), gateway, tracer); err != nil {
		t.Fatal(err)
	}
	spans := map[string]tracetest.SpanStub{}
	for _, span := range exporter.GetSpans() {
		spans[span.Name] = span
	}
	for child, parent := range map[string]string{"process order": "send order", "serve price": "process order"} {
		// A remote parent can only have come from the message's properties.
		actual, expected := spans[child].Parent, spans[parent].SpanContext.WithRemote(true)
		if !actual.IsValid() || !actual.Equal(expected) {
			t.Errorf("the parent of %q is %v, expected %v", child, actual, expected)
		}
	}
}

func TestInjectionKeepsAnExistingTraceparent(t *testing.T) {
	ctx, span := sdktrace.NewTracerProvider().Tracer("test").Start(t.Context(), "connection")
	defer span.End()
	expected := props.Block{}.AppendUser("traceparent", "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01")
	message := mqttkube.Publication{Properties: expected}
	if err := injectTraceContext(ctx, mqttkube.Access{}, &message); err != nil || string(message.Properties) != string(expected) {
		t.Errorf("the properties are %q with the error %v, expected %q", message.Properties, err, expected)
	}
}
