package admin_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/admin"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
)

func Example() {
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	metrics := admin.NewMetrics()
	gateway, err := mqttkube.New(bus, mqttkube.Options{Observe: metrics.Observe})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = gateway.Shutdown(context.Background()) }()

	handler := admin.Handler(gateway, metrics) // serve this with an http.Server

	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/api/mqtt/connections", nil))
	fmt.Print(response.Body)
	// Output: {"error":false,"error_string":"","data":{"connections":[],"total":0}}
}
