package main

func Example() {
	main()
	// Output:
	// the queue print.invoices has "invoice 17" from till-7
}
