package main

func Example() {
	main()
	// Output:
	// invoice is printed
	// label failed, and goes back to the queue
	// label is printed
}
