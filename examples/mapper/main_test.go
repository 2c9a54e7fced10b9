package main

func Example() {
	main()
	// Output:
	// events/site1/temp goes to the events channel site1.temp
	// queues/print goes to the queues channel print
	// zigbee2mqtt/Living Room goes to the events channel zigbee2mqtt.Living_x20_Room
	// $SYS/uptime is refused: not authorized (0x87)
	// events/+/temp listens on *.temp, and gets site2.temp as events/site2/temp
}
