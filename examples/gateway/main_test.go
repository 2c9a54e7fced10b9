package main

func Example() {
	main()
	// Output:
	// events/plant/boiler is 71.5
	// "=3" is refused: topic name invalid (0x90)
	// events/plant/pump is on
}
