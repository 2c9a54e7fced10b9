package topic_test

import (
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func Example() {
	for _, name := range []string{"events/site1/temp", "queues/jobs", "zigbee2mqtt/Living Room", "events//temp"} {
		if route, err := (topic.Mapper{}).Publish(name); err != nil {
			fmt.Println(reason.Of(err))
		} else {
			fmt.Println(route.Pattern, route.Channel)
		}
	}
	// Output:
	// events site1.temp
	// queues jobs
	// events zigbee2mqtt.Living_x20_Room
	// topic name invalid (0x90)
}

func ExampleMapper_Subscribe() {
	filter, _ := topic.Mapper{}.Subscribe("$share/workers/queues/jobs", 1)
	fmt.Println(filter.Pattern, filter.Channel, filter.Group)

	filter, _ = topic.Mapper{}.Subscribe("events/site1/#", 0)
	fmt.Println(filter.Channel, "and", filter.Parent)
	// Output:
	// queues jobs workers
	// site1.> and site1
}

func ExampleMapper_exact() {
	route, _ := topic.Mapper{Exact: true}.Publish("/spBv1.0/group")
	fmt.Println(route.Channel)
	// Output: _x00_.spBv1_x2E_0.group
}

func ExampleFilter_Topic() {
	filter, _ := topic.Mapper{}.Subscribe("#", 0)
	fmt.Println(filter.Topic("spBv1.0.group", "spBv1.0/group")) // from MQTT
	fmt.Println(filter.Topic("site1.temp", ""))                 // from a native client
	// Output:
	// spBv1.0/group
	// events/site1/temp
}

func ExampleMapper_Topic() {
	fmt.Println(topic.Mapper{}.Topic(topic.Store, "home.Living_x20_Room"))
	_, err := topic.Mapper{}.Topic(topic.Events, "a+b")
	fmt.Println(reason.Of(err))
	// Output:
	// store/home/Living Room <nil>
	// topic name invalid (0x90)
}
