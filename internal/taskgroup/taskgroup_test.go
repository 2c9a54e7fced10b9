package taskgroup_test

import (
	"fmt"

	"github.com/mqttkube/bridge/internal/taskgroup"
)

func Example() {
	var group taskgroup.Group
	group.Close()
	fmt.Println(group.TryGo(func() { fmt.Println("refused") }))
	group.Go(func() { group.Go(func() { fmt.Println("nested") }) })
	group.Wait()
	// Output:
	// false
	// nested
}
