package auth_test

import (
	"fmt"
	"log"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// The policy allows all clients to read public\..* and each sensor to write devices\.{client}\..*
func Example() {
	guard, err := auth.Load(auth.Files{Policy: "testdata/policy.json"})
	if err != nil {
		log.Fatal(err)
	}
	options := mqttkube.Options{Authenticate: guard.Authenticate, Authorize: guard.Authorize}

	for _, channel := range []string{"devices.sensor-1.temp", "devices.sensor-2.temp"} {
		access := mqttkube.Access{ClientID: "sensor-1", Pattern: topic.Events, Channel: channel, Write: true}
		fmt.Println(channel, options.Authorize(access))
	}
	// Output:
	// devices.sensor-1.temp true
	// devices.sensor-2.temp false
}
