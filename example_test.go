package bridge_test

import (
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// The topic mapping works without a gateway, in any broker.
func Example() {
	route, _ := topic.Mapper{}.Publish("events/site1/temp")
	fmt.Println(route.Pattern == topic.Events, route.Channel)

	filter, _ := topic.Mapper{}.Subscribe("$share/g/queues/jobs", 1)
	fmt.Println(filter.Pattern, filter.Channel, filter.Group)

	_, err := topic.Mapper{}.Publish("events//temp")
	fmt.Printf("%#x\n", byte(reason.Of(err)))

	tags, _ := props.ToTags([]props.UserProperty{{Key: "k", Value: "v"}})
	fmt.Println(props.FromTags(tags))
	// Output:
	// true site1.temp
	// queues jobs g
	// 0x90
	// [{k v}]
}
