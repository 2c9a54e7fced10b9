// Mapper maps MQTT topics to KubeMQ patterns and channels without a gateway, as a broker with its own KubeMQ client would.
package main

import (
	"fmt"
	"log"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func main() {
	var mapper topic.Mapper
	for _, topicName := range []string{"events/site1/temp", "queues/print", "zigbee2mqtt/Living Room", "$SYS/uptime"} {
		route, err := mapper.Publish(topicName)
		if err != nil {
			fmt.Printf("%s is refused: %v\n", topicName, reason.Of(err))
			continue
		}
		fmt.Printf("%s goes to the %v channel %s\n", topicName, route.Pattern, route.Channel)
	}

	filter, err := mapper.Subscribe("events/+/temp", 1) // at QoS 1
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("events/+/temp listens on %s, and gets site2.temp as %s\n", filter.Channel, filter.Topic("site2.temp", ""))
}
