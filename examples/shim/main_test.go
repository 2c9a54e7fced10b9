package main

func Example() {
	main()
	// Output:
	// > PUBLISH 1 "queues/print" "invoice"
	// < PUBACK 1 success (0x00)
	// > PUBLISH 2 "queues//print" "lost"
	// < PUBACK 2 topic name invalid (0x90)
	// > SUBSCRIBE 3 "$share/g/queues/print"
	// < SUBACK 3 success (0x00)
	// < PUBLISH 1 "queues/print" "invoice"
	// > PUBACK 1
}
