//go:build unix

package bridge_test

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
)

// The pages that these tests run follow three conventions:
//
//   - An "sh" block that starts with "# Terminal N" runs in that terminal. The commands of terminals 1 and 2
//     run until that terminal's next command, and those of terminal 3 run to completion.
//   - A "text" block is the next output of the terminal that the paragraph before it names last, or otherwise
//     of the terminal of the previous command.
//   - A "go" block that starts with "package main" is a complete program, and the next "text" block is its output.
const (
	gatewayTerminal    = "1"
	foregroundTerminal = "3"

	gatewayCommand   = "go run ./cmd/mqttkube"
	responderCommand = "go run ./docs/responder"
)

var (
	codeBlockPattern = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	terminalPattern  = regexp.MustCompile(`(?s).*[Tt]erminal\s(\d)`)
	listenerPattern  = regexp.MustCompile(`^listening on (\w+)://(.*)`)
	headingPattern   = regexp.MustCompile(`(?m)^#+ (.*)`)
	anchorPattern    = regexp.MustCompile(`\]\(([^):#]*)#([^)]*)\)`)

	// documentedAddresses holds the default address of each listener, by URL scheme.
	documentedAddresses = map[string]string{
		"mqtt": "127.0.0.1:1883", "ws": "127.0.0.1:8083", "grpc": "127.0.0.1:50000", "http": "127.0.0.1:8080",
	}
)

func TestDocsWalkthroughsPrintTheDocumentedOutput(t *testing.T) {
	for _, program := range []string{"mosquitto_sub", "mosquitto_pub", "mosquitto_rr", "stdbuf", "bash"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed", program)
		}
	}
	binaryDirectory := t.TempDir()
	if output, err := exec.Command("go", "build", "-o", binaryDirectory, "./cmd/mqttkube", "./docs/responder").CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, output)
	}
	for _, page := range []string{"README.md", "docs/tutorial.md"} {
		t.Run(filepath.Base(page), func(t *testing.T) {
			blocks := readCodeBlocks(t, page)
			// TestDocsProgramsRunInAnotherModule covers the blocks from the first Go program onward.
			if index := slices.IndexFunc(blocks, codeBlock.isProgram); index >= 0 {
				blocks = blocks[:index]
			}
			w := &walkthrough{t: t, binaryDirectory: binaryDirectory, workingDirectory: t.TempDir(), terminals: map[string]*shellProcess{}}
			w.runBlocks(blocks)
		})
	}
}

func TestDocsProgramsRunInAnotherModule(t *testing.T) {
	checkout, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	readme := readCodeBlocks(t, "README.md")
	setupIndex := findBlock(t, readme, "go mod commands", func(b codeBlock) bool { return strings.HasPrefix(b.text, "go mod init") })
	script := strings.ReplaceAll(readme[setupIndex].text, "/path/to/checkout", `"$CHECKOUT"`)

	pages, err := filepath.Glob("docs/*.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, page := range append(pages, "README.md") {
		blocks := readCodeBlocks(t, page)
		for index, program := range blocks {
			if !program.isProgram() {
				continue
			}
			t.Run(filepath.Base(page), func(t *testing.T) {
				laterBlocks := blocks[index:]
				expected := laterBlocks[findBlock(t, laterBlocks, "output", func(b codeBlock) bool { return b.language == "text" })].text

				var stderr strings.Builder
				cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
				cmd.Dir = t.TempDir()
				cmd.Env = append(os.Environ(), "CHECKOUT="+checkout, "GOWORK=off", "GOPROXY=off", "GOSUMDB=off")
				cmd.Stderr = &stderr
				if err := os.WriteFile(filepath.Join(cmd.Dir, "main.go"), []byte(program.text), 0o600); err != nil {
					t.Fatal(err)
				}
				output, err := cmd.Output()
				if err != nil || string(output) != expected {
					t.Errorf("got output %q and error %v, expected output %q; stderr:\n%s", output, err, expected, &stderr)
				}
			})
		}
	}
}

func TestDocsLinkToHeadingsThatExist(t *testing.T) {
	for _, pattern := range []string{"*.md", "docs/*.md", "examples/*.md"} {
		pages, err := filepath.Glob(pattern)
		if err != nil {
			t.Fatal(err)
		}
		for _, page := range pages {
			for _, link := range anchorPattern.FindAllStringSubmatch(readPage(t, page), -1) {
				target := page
				if link[1] != "" {
					target = filepath.Join(filepath.Dir(page), link[1])
				}
				if !slices.Contains(listAnchors(readPage(t, target)), link[2]) {
					t.Errorf("%s links to #%s, which is not a heading of %s", page, link[2], target)
				}
			}
		}
	}
}

// listAnchors returns the anchors that GitHub generates for the headings in markdown.
func listAnchors(markdown string) []string {
	punctuation := regexp.MustCompile(`[^\pL\pN _-]`)
	var anchors []string
	for _, heading := range headingPattern.FindAllStringSubmatch(codeBlockPattern.ReplaceAllString(markdown, ""), -1) {
		words := punctuation.ReplaceAllString(strings.ToLower(heading[1]), "")
		anchors = append(anchors, strings.ReplaceAll(words, " ", "-"))
	}
	return anchors
}

// codeBlock is a fenced code block of a Markdown page.
type codeBlock struct {
	language string
	text     string
	// introduction is the paragraph before the block. It is empty if another block precedes this one.
	introduction string
}

func (b codeBlock) isProgram() bool {
	return b.language == "go" && strings.HasPrefix(b.text, "package main")
}

func readPage(t *testing.T, path string) string {
	t.Helper()
	markdown, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(markdown)
}

func readCodeBlocks(t *testing.T, path string) []codeBlock {
	t.Helper()
	markdown := readPage(t, path)
	prose := codeBlockPattern.Split(markdown, -1)
	var blocks []codeBlock
	for i, match := range codeBlockPattern.FindAllStringSubmatch(markdown, -1) {
		paragraphs := strings.Split(strings.TrimSpace(prose[i]), "\n\n")
		blocks = append(blocks, codeBlock{language: match[1], text: match[2], introduction: paragraphs[len(paragraphs)-1]})
	}
	return blocks
}

// findBlock returns the index of the first block that matches, and fails the test if there is none.
func findBlock(t *testing.T, blocks []codeBlock, description string, matches func(codeBlock) bool) int {
	t.Helper()
	index := slices.IndexFunc(blocks, matches)
	if index < 0 {
		t.Fatalf("the page has no block with the %s", description)
	}
	return index
}

// walkthrough runs the commands of one page, as a reader would in three terminals.
type walkthrough struct {
	t                *testing.T
	binaryDirectory  string
	workingDirectory string
	mqttAddress      string
	terminals        map[string]*shellProcess
}

func (w *walkthrough) runBlocks(blocks []codeBlock) {
	var terminal string
	outputCount := 0
	for _, block := range blocks {
		firstLine, commands, _ := strings.Cut(block.text, "\n")
		switch {
		case block.language == "text":
			if match := terminalPattern.FindStringSubmatch(block.introduction); match != nil {
				terminal = match[1]
			}
			w.expectOutput(terminal, block.text)
			outputCount++
		case strings.HasPrefix(firstLine, "# Terminal "):
			terminal = strings.TrimPrefix(firstLine, "# Terminal ")
			w.runCommands(terminal, commands)
		case block.text == gatewayCommand+"\n":
			terminal = gatewayTerminal
			w.runCommands(terminal, block.text)
		case block.text == "go test ./...\n":
			// This command would run the test recursively.
		default:
			w.t.Fatalf("the block names no terminal:\n%s", block.text)
		}
	}
	w.expectNoFurtherOutput()
	if outputCount == 0 {
		w.t.Error("the page shows no output")
	}
}

// runCommands interrupts the previous command of terminal, and starts commands. It returns when they have
// finished, or when the gateway or subscriber that they start is ready.
func (w *walkthrough) runCommands(terminal, commands string) {
	w.expectNoFurtherOutput()
	if previous := w.terminals[terminal]; previous != nil {
		previous.stop()
	}
	process := startShell(w.t, w.workingDirectory, w.buildScript(commands))
	w.terminals[terminal] = process
	switch {
	case terminal == gatewayTerminal:
		w.waitForListeners(process)
	case terminal == foregroundTerminal:
		process.waitForSuccess()
	case strings.HasPrefix(commands, "mosquitto_sub"):
		process.waitForSubscription()
	}
}

// buildScript adapts commands to the prebuilt binaries and to free ports. It runs mosquitto_sub with
// line-buffered debug output, which reports the SUBACK.
func (w *walkthrough) buildScript(commands string) string {
	_, mqttPort, _ := net.SplitHostPort(w.mqttAddress)
	replacer := strings.NewReplacer(
		gatewayCommand, fmt.Sprintf("exec %q", filepath.Join(w.binaryDirectory, "mqttkube")),
		responderCommand, fmt.Sprintf("exec %q", filepath.Join(w.binaryDirectory, "responder")),
		documentedAddresses["mqtt"], w.mqttAddress,
		"mosquitto_sub", "stdbuf -oL mosquitto_sub -d -h 127.0.0.1 -p "+mqttPort,
		"mosquitto_pub", "mosquitto_pub -h 127.0.0.1 -p "+mqttPort,
		"mosquitto_rr", "mosquitto_rr -h 127.0.0.1 -p "+mqttPort,
	)
	return "export CONNECTORSMQTT_PORT=0 CONNECTORSMQTT_WS_PORT=0 MQTTKUBE_GRPC_PORT=0 MQTTKUBE_HTTP_PORT=0\n" + replacer.Replace(commands)
}

// waitForListeners reads the gateway's output until it has reported every listener. It keeps those lines,
// with the documented addresses in place of the actual ones.
func (w *walkthrough) waitForListeners(gateway *shellProcess) {
	for len(gateway.unchecked) < len(documentedAddresses) {
		match := listenerPattern.FindStringSubmatch(gateway.readLine())
		if match == nil {
			continue
		}
		scheme, address := match[1], match[2]
		if scheme == "mqtt" {
			w.mqttAddress = address
		}
		gateway.unchecked = append(gateway.unchecked, "listening on "+scheme+"://"+documentedAddresses[scheme])
	}
}

func (w *walkthrough) expectOutput(terminal, expectedText string) {
	process := w.terminals[terminal]
	if process == nil {
		w.t.Fatalf("the page shows output before any command in terminal %q:\n%s", terminal, expectedText)
	}
	expected := strings.Split(strings.TrimSuffix(expectedText, "\n"), "\n")
	for len(process.unchecked) < len(expected) {
		process.appendOutput(process.readLine())
	}
	if !slices.Equal(process.unchecked, expected) {
		w.t.Fatalf("terminal %s printed %q, expected %q", terminal, process.unchecked, expected)
	}
	process.unchecked = nil
}

// expectNoFurtherOutput fails the test if the last command that ran to completion printed more than the page shows.
func (w *walkthrough) expectNoFurtherOutput() {
	if process := w.terminals[foregroundTerminal]; process != nil && len(process.unchecked) > 0 {
		w.t.Fatalf("the page does not show the output %q of:\n%s", process.unchecked, process.script)
	}
}

// shellProcess is a running shell script whose standard output and standard error are read by line.
type shellProcess struct {
	t      *testing.T
	script string
	cmd    *exec.Cmd
	cancel context.CancelFunc
	output *os.File
	lines  *bufio.Scanner
	// unchecked holds the lines that were read but not yet compared with the page.
	unchecked []string
}

func startShell(t *testing.T, directory, script string) *shellProcess {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer writer.Close()

	ctx, cancel := context.WithCancel(t.Context())
	cmd := exec.CommandContext(ctx, "bash", "-ec", script)
	cmd.Dir = directory
	// The user's own settings must not reach the gateway or Mosquitto's clients.
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + directory}
	cmd.Stdout = writer
	cmd.Stderr = writer
	// The script has its own process group, so that the signal also reaches its children.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	cmd.WaitDelay = testkit.Timeout

	process := &shellProcess{t: t, script: script, cmd: cmd, cancel: cancel, output: reader, lines: bufio.NewScanner(reader)}
	t.Cleanup(process.stop)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	return process
}

// stop terminates the script if it is still running, and waits for it to exit. It may be called more than once.
func (p *shellProcess) stop() {
	p.cancel()
	_ = p.cmd.Wait() // the error only reports the signal, or a repeated call
	p.output.Close()
}

// scanLine advances to the next line, and returns false at the end of the output. It fails the test after testkit.Timeout.
func (p *shellProcess) scanLine() bool {
	if err := p.output.SetReadDeadline(time.Now().Add(testkit.Timeout)); err != nil {
		p.t.Fatal(err)
	}
	found := p.lines.Scan()
	if err := p.lines.Err(); err != nil {
		p.t.Fatalf("%v after the output %q of:\n%s", err, p.unchecked, p.script)
	}
	if found {
		p.t.Log(p.lines.Text())
	}
	return found
}

func (p *shellProcess) readLine() string {
	if !p.scanLine() {
		p.t.Fatalf("the output ended early, after %q, for:\n%s", p.unchecked, p.script)
	}
	return p.lines.Text()
}

// appendOutput adds line to p.unchecked, unless it is debug output of mosquitto_sub.
func (p *shellProcess) appendOutput(line string) {
	if !strings.HasPrefix(line, "Client ") && !isSubackLine(line) {
		p.unchecked = append(p.unchecked, line)
	}
}

func isSubackLine(line string) bool { return strings.HasPrefix(line, "Subscribed (mid:") }

func (p *shellProcess) waitForSubscription() {
	for line := p.readLine(); !isSubackLine(line); line = p.readLine() {
		p.appendOutput(line)
	}
}

func (p *shellProcess) waitForSuccess() {
	for p.scanLine() {
		p.appendOutput(p.lines.Text())
	}
	if err := p.cmd.Wait(); err != nil {
		p.t.Fatalf("%v after the output %q of:\n%s", err, p.unchecked, p.script)
	}
}
