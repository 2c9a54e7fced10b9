package main

import (
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

type explainCommand struct {
	Mapping mappingSettings `embed:""`
	Topics  []string        `arg:"" name:"topic" sep:"none" help:"Topic names or filters, such as events/site1/temp."`
}

func (c *explainCommand) Run() error {
	mapper := c.Mapping.newTopicMapper()
	for _, name := range c.Topics {
		route, err := mapper.Publish(name)
		fmt.Printf("%q\n  publish:   %s\n", name, describeMapping(route.Pattern, route.Channel, err))

		filter, err := mapper.Subscribe(name, 1)
		description := describeMapping(filter.Pattern, filter.Channel, err)
		if filter.Parent != "" {
			description += " and " + filter.Parent
		}
		if filter.Group != "" {
			description += fmt.Sprintf(", group %q", filter.Group)
		}
		fmt.Printf("  subscribe: %s\n", description)
	}
	return nil
}

func describeMapping(pattern topic.Pattern, channel string, err error) string {
	switch {
	case err != nil:
		return fmt.Sprintf("refused with 0x%02X: %s", byte(reason.Of(err)), reason.Text(err))
	case pattern == topic.Reply:
		return "a reply topic, only for the client with that id; it never reaches the bus"
	case pattern == topic.Answer:
		return "a response topic, only for the responder that received the request"
	}
	return fmt.Sprintf("pattern %s, channel %s", pattern, channel)
}
