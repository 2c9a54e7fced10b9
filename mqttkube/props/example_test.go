package props_test

import (
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/props"
)

func Example() {
	tags, err := props.ToTags([]props.UserProperty{{Key: "unit", Value: "F"}, {Key: "site", Value: "1"}, {Key: "unit", Value: "C"}})
	fmt.Println(tags, err)

	tags["raw"] = "\xff" // not a valid MQTT string
	fmt.Println(props.FromTags(tags))
	// Output:
	// map[site:1 unit:C] <nil>
	// [{site 1} {unit C}]
}

func ExampleBlock_Canonical() {
	block := props.Block{}.AppendUser("unit", "F").AppendUser("site", "1").AppendUser("unit", "C")

	var scratch props.Block
	block, _ = block.Canonical(&scratch)
	properties, _ := block.Decode()
	fmt.Println(properties.User)
	// Output: [{site 1} {unit C}]
}

func ExampleBlock_User() {
	block := props.Block{}.AppendUser("unit", "F").AppendUser("site", "1").AppendUser("unit", "C")

	fmt.Println(block.User("unit"))
	_, ok := block.User("firmware")
	fmt.Println(ok)
	// Output:
	// C true
	// false
}
