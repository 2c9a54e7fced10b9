package main

func Example() {
	main()
	// Output:
	// q1 on $reply/till-7/stock: 42 bolts in stock
}
