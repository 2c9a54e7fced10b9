// Command mqttkube is a gateway between MQTT 3.1.1 and 5.0 clients and KubeMQ's five messaging
// patterns. Without arguments it listens on loopback and uses an embedded bus. See mqttkube --help.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/alecthomas/kong"
)

type commandLine struct {
	Serve   serveCommand     `cmd:"" default:"withargs" help:"Serve MQTT clients. This is the default command."`
	Sidecar sidecarCommand   `cmd:"" help:"Connect to an existing broker, such as Mosquitto, and relay messages between it and the bus."`
	Explain explainCommand   `cmd:"" help:"Show the pattern and channel of each topic, or why it is refused."`
	Demo    demoCommand      `cmd:"" help:"Demonstrate the five patterns with an MQTT client and a KubeMQ client."`
	Version kong.VersionFlag `help:"Print the version."`
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal terminates the process immediately

	unsetServiceLinks()
	parsed := kong.Parse(new(commandLine),
		kong.Name("mqttkube"),
		kong.Description("A gateway between MQTT 3.1.1 and 5.0 clients and KubeMQ's five messaging patterns."),
		kong.Help(printHelp),
		kong.Vars{"version": "mqttkube " + readVersion()},
		kong.BindFor(ctx),
		kong.NamedMapper("integer", newMapper(decodeInteger)),
		kong.NamedMapper("choice", newMapper(decodeChoice)),
		kong.NamedMapper("text", newMapper(decodeText)),
		kong.NamedMapper("filepath", newMapper(decodeFilePath)),
		kong.NamedMapper("host", newMapper(decodeHost)),
		kong.NamedMapper("boolean", booleanMapper{}),
	)
	parsed.FatalIfErrorf(checkEnvironment(parsed.Model))
	parsed.FatalIfErrorf(parsed.Run())
}

// printHelp prints kong's help. If no command is selected, it also prints the flags of the default command.
func printHelp(options kong.HelpOptions, ctx *kong.Context) error {
	if err := kong.DefaultHelpPrinter(options, ctx); err != nil || ctx.Selected() != nil {
		return err
	}
	serve, err := kong.Trace(ctx.Kong, []string{"serve"})
	if err != nil {
		return err
	}
	fmt.Println()
	return kong.DefaultHelpPrinter(options, serve)
}

func readVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
