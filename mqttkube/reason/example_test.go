package reason_test

import (
	"errors"
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

func Example() {
	err := fmt.Errorf("disk /data is full: %w", reason.New(reason.QuotaExceeded, "the queue is full; try again later"))

	// The code and Reason String for the client omit the wrapping text.
	fmt.Println(reason.Of(err))
	fmt.Println(reason.Text(err))
	fmt.Println(errors.Is(err, reason.QuotaExceeded), reason.Permanent(err))
	// Output:
	// quota exceeded (0x97)
	// the queue is full; try again later
	// true false
}

func ExampleCode_V311() {
	fmt.Println(reason.BadCredentials.V311(reason.Connack))
	fmt.Println(reason.NotAuthorized.V311(reason.Puback)) // MQTT 3.1.1 closes the connection instead
	// Output:
	// 4 true
	// 0 false
}

func ExampleCode_Format() {
	fmt.Printf("%v is %02X\n", reason.NotAuthorized, reason.NotAuthorized)
	// Output: not authorized (0x87) is 87
}

func ExampleCodes() {
	for code := range reason.Codes() {
		if code.In(reason.Auth) {
			fmt.Printf("%02X %s\n", code, code.Name())
		}
	}
	// Output:
	// 00 success
	// 18 continue authentication
	// 19 re-authenticate
}
