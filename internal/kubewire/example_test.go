package kubewire_test

import (
	"fmt"
	"time"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
)

func Example() {
	event := kubewire.ToEventReceive(&backend.Message{
		Channel: "site.temp", Topic: "store/site/temp", Sender: "sensor 7", QoS: 1, Payload: []byte("21.5"),
		Properties: props.Block{}.AppendUser("unit", "C"), Sequence: 3, Time: time.Unix(0, 35),
	})
	fmt.Println(event.EventID, event.Tags, string(event.Body))
	fmt.Println(kubewire.FromEventReceive(event).Sender)
	// Output:
	// mqtt/1/z-3?q=1&t=store/site/temp&s=sensor%207 map[unit:C] 21.5
	// sensor 7
}
